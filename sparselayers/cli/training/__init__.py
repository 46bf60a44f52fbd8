"""The parts of `sparselayers finetune`."""
