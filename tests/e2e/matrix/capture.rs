//! Programs that ignore the proxy variables, under `run --capture`.
