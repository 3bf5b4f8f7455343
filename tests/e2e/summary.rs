//! The summary that ends a `run`.
