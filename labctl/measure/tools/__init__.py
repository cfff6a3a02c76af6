"""genai-perf and AIPerf, as senders of labctl's own requests."""
