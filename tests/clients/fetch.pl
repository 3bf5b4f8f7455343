# Gets each URL with LWP and a 5 s read timeout, and prints what came.
use strict;
use warnings;
use LWP::UserAgent;

my $agent = LWP::UserAgent->new(timeout => 5);
for my $url (@ARGV) {
    my $response = $agent->get($url);
    print $response->content, "\nstatus ", $response->code, "\n";
}
