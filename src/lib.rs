mod ca;
mod clock;
mod config;
mod identity;
mod pace;
mod refusal;
mod tls;
mod duration;
mod robots;
mod target;
#[cfg(test)]
mod testing;
mod text;
