mod ca;
mod clock;
mod config;
mod identity;
mod body;
mod silence;
mod upstream;
mod open_files;
mod pace;
mod refusal;
mod tls;
mod duration;
mod robots;
mod target;
#[cfg(test)]
mod testing;
mod text;
