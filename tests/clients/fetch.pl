# fetch.pl LIBRARY URL...: gets each URL with a 5 s read timeout, and prints what came.
use strict;
use warnings;

my %libraries = (
    lwp => sub {
        require LWP::UserAgent;
        my $response = LWP::UserAgent->new(timeout => 5)->get(shift);
        return $response->content, $response->code;
    },
    http_tiny => sub {
        require HTTP::Tiny;
        my $response = HTTP::Tiny->new(timeout => 5, verify_SSL => 1)->get(shift);
        return $response->{content}, $response->{status};
    },
    mojolicious => sub {
        require Mojo::UserAgent;
        my $response = Mojo::UserAgent->new(inactivity_timeout => 5)->get(shift)->result;
        return $response->body, $response->code;
    },
);

my $library = shift;
printf "%s\nstatus %s\n", $libraries{$library}->($_) for @ARGV;
