"""LoRA on sparse and int8 layers. `hooks.py` loads this once the program has imported peft."""

from transformers.utils.versions import require_version

require_version("peft>=0.22", 'LoRA needs it: pip install --upgrade "sparselayers[peft]"')

# Importing peft may load `injection`, which must not find one of its own imports half done.
import peft  # noqa: E402, F401
