# shellcheck shell=sh
# Makes certificates in the current folder with the openssl command, as operators of sites do.
# Each NAME.pem has its key in NAME.key. The site shows site.pem, then chain.pem if there is one.
# Clients trust trusted.pem. KEY, CN and DAYS change what the next certificate gets.

EC='ec -pkeyopt ec_paramgen_curve:P-256'
CA='basicConstraints=critical,CA:TRUE'
SAN='subjectAltName=DNS:shop.test'

# request NAME [OPTION...]
request() {
    name=$1
    shift
    # shellcheck disable=SC2086
    openssl req -newkey ${KEY:-$EC} -nodes -keyout "$name.key" -subj "/CN=${CN:-$name}" "$@"
}

# sign NAME ISSUER EXTENSIONS [OPTION...], for the request in NAME.csr
sign() {
    name=$1 issuer=$2
    printf '%b\n' "$3" >extensions
    shift 3
    openssl x509 -req -in "$name.csr" -CA "$issuer.pem" -CAkey "$issuer.key" -days "${DAYS:-2}" \
        -extfile extensions -out "$name.pem" "$@"
}

# issue NAME ISSUER EXTENSIONS [OPTION...]
issue() {
    request "$1" -out "$1.csr"
    sign "$@"
}

# self_signed [OPTION...]: the site's certificate, which clients trust as it is
self_signed() {
    request site -x509 -out site.pem "$@"
    cp site.pem trusted.pem
}

# version_1 OPTION...: the site's certificate, with no extensions
version_1() {
    CN=shop.test request site -out site.csr
    openssl x509 -req -in site.csr -out site.pem "$@"
}

# rsa [BITS]: an ordinary certificate with an RSA key
rsa() {
    KEY=rsa:${1:-2048} issue site root "$SAN"
}

request root -x509 -out root.pem
cp root.pem trusted.pem
issue middle root "$CA"
issue site root "$SAN"
