recipe: own_recipe:sine # A module in the working directory, and its function.
recipe_args: {frequency: 3.0}
# The rest is as for the built-in recipes.
data: {batch_size: 32}
optimizer: {lr: 5e-2, weight_decay: 0}
train: {steps: 300}
