"""Names for the objects of other libraries, which are put together at run time."""

from typing import Any, TypeAlias

Network: TypeAlias = Any  # a model of transformers, of peft, or of the user's own class
Layer: TypeAlias = Any  # one of its modules, whose attributes depend on its family
Config: TypeAlias = Any  # of such a model, or of an adapter
AutoClass: TypeAlias = Any  # such as AutoModelForCausalLM
Tokenizer: TypeAlias = Any  # one of transformers'
AutogradContext: TypeAlias = Any  # the `ctx` of a torch.autograd.Function
