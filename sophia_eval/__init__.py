"""Activation steering that breaks a language model out of reasoning self-loops.

The start-up hook imports this package in every interpreter, so it must stay empty.
"""

__version__ = "0.2.0"
