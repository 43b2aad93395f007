from fastrl.nets.encoders import encoder_for  # noqa: F401
from fastrl.nets.images import GreyFrame  # noqa: F401
from fastrl.nets.normalizers import Encoder, Normalizer  # noqa: F401
