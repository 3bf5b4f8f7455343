# fetch.R LIBRARY URL...: gets each URL with that library's defaults, and prints its status.

libraries <- list(
    httr = function(url) httr::status_code(httr::GET(url)),
    httr2 = function(url) {
        request <- httr2::req_error(httr2::request(url), is_error = function(response) FALSE)
        httr2::resp_status(httr2::req_perform(request))
    },
    rvest = function(url) {
        # Newer versions of the curl package name the status only in a warning. `read_html` would
        # open the same connection for a URL, but hide that.
        status_of <- function(fault) sub(".*error:? (\\d+).*", "\\1", conditionMessage(fault))
        read <- function() rvest::read_html(curl::curl(url, "rb"))
        tryCatch({ read(); 200 }, warning = status_of, error = status_of)
    }
)

arguments <- commandArgs(trailingOnly = TRUE)
for (url in arguments[-1]) writeLines(paste("status", libraries[[arguments[1]]](url)))
