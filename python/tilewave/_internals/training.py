"""What tells whether a process has trained."""

from tilewave._internals import Part

PART = Part("tilewave's summary at exit")

# It rises with each autograd node that this thread makes.
next_node_number = PART.declare("torch._C._autograd:_get_sequence_nr")
