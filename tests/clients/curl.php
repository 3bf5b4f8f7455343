<?php
// Gets each URL with the defaults of PHP's curl, and prints what came.
foreach (array_slice($argv, 1) as $url) {
    $curl = curl_init($url);
    curl_exec($curl);
    echo curl_error($curl), "\nstatus ", curl_getinfo($curl, CURLINFO_RESPONSE_CODE), "\n";
}
