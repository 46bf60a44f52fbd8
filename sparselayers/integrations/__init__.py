"""What sparse layers need of other libraries, and of the rest of torch."""

from sparselayers.integrations.stock_methods import wrap_stock_methods
from sparselayers.nn.base import install_listeners

install_listeners.append(wrap_stock_methods)
