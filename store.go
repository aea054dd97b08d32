package millrace

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
)

// Store keeps the payloads of claim checks: values too large for Kafka, whose
// records carry only a reference. A producer puts them, and a consumer gets and
// verifies them. Nothing in this module deletes one, so expire them later than
// the topic's records.
//
// A name is the payload's SHA-256 in 64 hex digits, whatever a record claims.
// Both methods must be safe for concurrent use.
type Store interface {
	// Put returns once data is durable. It must not keep the slice.
	Put(ctx context.Context, name string, data []byte) error

	// Get returns the data stored under name, which the caller then owns.
	Get(ctx context.Context, name string) ([]byte, error)
}

// DirStore is a [Store] with one file per payload in the named directory,
// which producers and consumers must share. No name or link leads outside it.
// Its calls cannot be cancelled.
type DirStore string

// Put writes the file whole or not at all, and syncs it to disk.
// It creates the directory if need be.
func (d DirStore) Put(_ context.Context, name string, data []byte) error {
	if err := os.MkdirAll(string(d), 0o750); err != nil {
		return err
	}
	root, err := os.OpenRoot(string(d))
	if err != nil {
		return err
	}
	defer root.Close()

	part := ".part-" + rand.Text()
	file, err := root.OpenFile(part, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err = errors.Join(err, file.Sync(), file.Close()); err == nil {
		err = root.Rename(part, name)
	}
	if err != nil {
		return errors.Join(err, root.Remove(part))
	}
	// The new name survives a power cut only once the directory is synced.
	dir, err := root.Open(".")
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// Get reads the file.
func (d DirStore) Get(_ context.Context, name string) ([]byte, error) {
	root, err := os.OpenRoot(string(d))
	if err != nil {
		return nil, err
	}
	defer root.Close()
	return root.ReadFile(name)
}
