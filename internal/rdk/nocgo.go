//go:build !cgo

package rdk

// Every other file needs cgo, so a build without it prints this one error.
var _ int = "millrace's producer, consumer and admin need cgo: install a C compiler and set CGO_ENABLED=1"
