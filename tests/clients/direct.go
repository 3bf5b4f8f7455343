// Gets each URL with a Transport of its own, which knows no proxy, and prints what came.
package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
)

func main() {
	client := http.Client{Transport: &http.Transport{ForceAttemptHTTP2: true}}
	for _, url := range os.Args[1:] {
		response, err := client.Get(url)
		if err == nil {
			_, err = io.Copy(os.Stdout, response.Body)
		}
		if err != nil {
			panic(err)
		}
		response.Body.Close()
		fmt.Println("\nstatus", response.StatusCode)
	}
}
