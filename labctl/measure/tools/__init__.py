"""Runs genai-perf or AIPerf to send labctl's own requests, and reads their exports."""
