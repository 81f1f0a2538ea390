"""PEFT LoRA adapters: their config, merging one as it is read, and saving one."""
