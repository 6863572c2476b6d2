"""The concrete tasks. No other package of `daer_core` imports one."""
