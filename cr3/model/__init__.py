"""What --model names: loading it, its prompts, its adapters, and its export."""
