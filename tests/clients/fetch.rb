# Gets each URL with open-uri and a 5 s read timeout, and prints what came.
require "open-uri"

ARGV.each do |url|
  response = begin
    URI.open(url, read_timeout: 5)
  rescue OpenURI::HTTPError => error
    error.io
  end
  puts response.read, "status #{response.status.first}"
end
