//go:build cgo

package rdk

import (
	"context"
	"errors"
	"fmt"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"

	"github.com/millrace/millrace"
)

// Code returns the Kafka error code within err, or kafka.ErrNoError.
func Code(err error) kafka.ErrorCode {
	cause, _ := errors.AsType[kafka.Error](err)
	return cause.Code()
}

func isDenial(err error) bool { return errors.Is(err, millrace.ErrAuthentication) }

// Explain wraps a librdkafka error, or a missed deadline, in the root package's
// sentinel for it. A timeout also gets the brokers' addresses and the last
// specific connection error. Nil, and a kafka.Error that says "no error", give
// nil; other errors come back as they are.
func (l *Link) Explain(err error) error {
	if result, ok := err.(kafka.Error); err == nil || ok && result.Code() == kafka.ErrNoError { //nolint:errorlint // a bare per-item result
		return nil
	}
	switch Code(err) {
	case kafka.ErrUnknownTopic, kafka.ErrUnknownTopicOrPart, kafka.ErrUnknownTopicID:
		return fmt.Errorf("%w (check its name, or create it with admin.Ensure): %w", millrace.ErrUnknownTopic, err)
	case kafka.ErrTopicAuthorizationFailed, kafka.ErrGroupAuthorizationFailed,
		kafka.ErrClusterAuthorizationFailed, kafka.ErrTransactionalIDAuthorizationFailed:
		return fmt.Errorf("%w (grant this user the ACL): %w", millrace.ErrNotAuthorized, err)
	case kafka.ErrMsgSizeTooLarge, kafka.ErrRecordListTooLarge:
		return fmt.Errorf("%w: %w", millrace.ErrTooLarge, err)
	case kafka.ErrAuthentication, kafka.ErrSsl, kafka.ErrSaslAuthenticationFailed:
		return fmt.Errorf("%w: %w", millrace.ErrAuthentication, err)
	case kafka.ErrTimedOut, kafka.ErrTimedOutQueue, kafka.ErrMsgTimedOut, kafka.ErrRequestTimedOut,
		kafka.ErrTransport, kafka.ErrAllBrokersDown, kafka.ErrResolve, kafka.ErrNetworkException,
		kafka.ErrBrokerNotAvailable, kafka.ErrLeaderNotAvailable, kafka.ErrNotLeaderForPartition,
		kafka.ErrCoordinatorNotAvailable, kafka.ErrCoordinatorLoadInProgress, kafka.ErrNotCoordinator,
		kafka.ErrPartial, kafka.ErrWaitCoord, kafka.ErrNotController, kafka.ErrFencedLeaderEpoch, kafka.ErrUnknownLeaderEpoch,
		kafka.ErrOffsetNotAvailable, kafka.ErrNotEnoughReplicas, kafka.ErrNotEnoughReplicasAfterAppend:
	default:
		if !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
	}
	return l.WithCause(fmt.Errorf("Kafka at %s is %w: %w", l.brokers, millrace.ErrUnavailable, err)) //nolint:staticcheck // a name
}

// WithCause adds the last specific connection error, if there is a recent one.
func (l *Link) WithCause(err error) error {
	if cause := l.lastCause(); cause != nil {
		return fmt.Errorf("%w; last connection error: %w", err, cause)
	}
	return err
}
