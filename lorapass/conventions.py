"""What Hugging Face's libraries have fixed. It imports nothing, so any module may use it."""

IGNORED_LABEL = -100
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
