mod assets;
mod crawl;
mod limiter;
mod limits;
