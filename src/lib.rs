mod clock;
mod duration;
mod robots;
mod target;
#[cfg(test)]
mod testing;
mod text;
