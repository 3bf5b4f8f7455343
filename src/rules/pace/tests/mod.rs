mod crawl;
mod limiter;
mod limits;
