"""Stand-ins for accelerators. Under `building_for` one, a CPU runs the program meant for it."""

from jaxtrain.core.target import Target

CPU = Target("cpu", "cpu")
T4 = Target("gpu", "Tesla T4", 7.5)
H100 = Target("gpu", "NVIDIA H100", 9.0)
TPU = Target("tpu", "TPU v5 lite")
