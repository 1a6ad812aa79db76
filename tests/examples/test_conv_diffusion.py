from examples import conv_diffusion


def test_the_convolutional_example_draws_bars_as_their_labels_say():
    pictures = conv_diffusion.main(steps=60)
    # A lying bar changes from row to row, and a standing one from column to column.
    is_lying = pictures.mean(2).std(1) > pictures.mean(1).std(1)
    assert is_lying.tolist() == [True] * 4 + [False] * 4
