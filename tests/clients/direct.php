<?php
// Gets each URL with file_get_contents, which knows no proxy, and prints what came.
$context = stream_context_create(["http" => ["ignore_errors" => true, "timeout" => 5]]);
foreach (array_slice($argv, 1) as $url) {
    $text = file_get_contents($url, false, $context);
    $status = explode(" ", $http_response_header[0])[1];
    echo "$text\nstatus $status\n";
}
