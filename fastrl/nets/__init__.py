"""Networks, and the flat-parameter models that train them."""
