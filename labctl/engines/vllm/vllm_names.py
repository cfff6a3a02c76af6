"""Groups of vLLM's settings that labctl treats alike."""

PARALLEL = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
# How the names begin of the settings that are checked against other settings, or against the model.
INTERDEPENDENT = (
    "max_num_", "max_model_len", "enable_chunked_prefill", "disable_chunked_prefill", "long_prefill_token_threshold",
    "spec", "hf_", "config_format", "enable_auto_tool_choice", "tool_call_parser", "enable_log_",
)  # fmt: skip
