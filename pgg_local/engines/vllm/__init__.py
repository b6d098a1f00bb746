"""The two engines that ask vLLM: in a process that we start, or over HTTP."""
