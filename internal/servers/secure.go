package servers

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/millrace/millrace"
)

const saslUser = "app"

// security is what the SASL_SSL listeners of one cluster share.
type security struct {
	brokers  []string
	caFile   string
	password func() string // a function, so that fmt cannot print it
}

// SecureCluster returns the settings that reach the SASL_SSL listeners: the
// cluster's own certificate authority, and the user "app" with SCRAM-SHA-512.
// The same name and password work with SCRAM-SHA-256 and PLAIN, and
// [UnsecuredToken] works with OAUTHBEARER. The certificate names 127.0.0.1
// alone, so "localhost" fails the host name check.
//
// Each call returns a copy that is the caller's to change. It panics unless
// the cluster was started with Secure or Authorizer.
func (k *Kafka) SecureCluster() millrace.Cluster {
	if k.secure == nil {
		panic("servers: SecureCluster needs a cluster started with KafkaOptions.Secure")
	}
	return millrace.Cluster{
		Brokers: slices.Clone(k.secure.brokers),
		TLS:     &millrace.TLS{CAFile: k.secure.caFile},
		SASL:    &millrace.SASL{Mechanism: "SCRAM-SHA-512", Username: saslUser, Password: millrace.Secret(k.secure.password())},
	}
}

// UnsecuredToken is a [millrace.SASL] Token function for a secure cluster. It
// returns an unsigned JWT for the user "app" that lasts an hour.
func UnsecuredToken(context.Context) (millrace.Secret, time.Time, error) {
	expires := time.Now().Add(time.Hour).Truncate(time.Second)
	encode := base64.RawURLEncoding.EncodeToString
	claims := fmt.Appendf(nil, `{"sub":%q,"exp":%d}`, saslUser, expires.Unix())
	return millrace.Secret(encode([]byte(`{"alg":"none"}`)) + "." + encode(claims) + "."), expires, nil
}

// newSecurity makes a password, and writes fresh certificates to g's folder.
func newSecurity(g *group) (*security, error) {
	ca, keystore, err := certificates()
	if err != nil {
		return nil, fmt.Errorf("servers: making a certificate: %w", err)
	}
	password := rand.Text()
	return &security{caFile: g.path("ca.pem"), password: func() string { return password }},
		g.write(map[string]string{"ca.pem": ca, "broker.pem": keystore})
}

func (s *security) settings() map[string]string {
	const listener, modules = "listener.name.sasl_ssl.", "org.apache.kafka.common.security."
	const scram = modules + "scram.ScramLoginModule required;"
	return map[string]string{
		"ssl.keystore.type":                         "PEM",
		"ssl.keystore.location":                     "broker.pem",
		"sasl.enabled.mechanisms":                   "SCRAM-SHA-512,SCRAM-SHA-256,PLAIN,OAUTHBEARER",
		listener + "scram-sha-512.sasl.jaas.config": scram,
		listener + "scram-sha-256.sasl.jaas.config": scram,
		listener + "plain.sasl.jaas.config":         fmt.Sprintf("%splain.PlainLoginModule required user_%s=%q;", modules, saslUser, s.password()),
		listener + "oauthbearer.sasl.jaas.config":   modules + `oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";`,
	}
}

// formatArgs make the storage tool create the SCRAM user.
func (s *security) formatArgs() []string {
	user := fmt.Sprintf("=[name=%s,password=%s]", saslUser, s.password())
	return []string{"--add-scram", "SCRAM-SHA-512" + user, "--add-scram", "SCRAM-SHA-256" + user}
}

// certificates returns, in PEM, a new authority's certificate, and a broker's
// key followed by its certificate from that authority.
func certificates() (ca, keystore string, err error) {
	caKey, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", "", err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", "", err
	}
	from, until := time.Now().Add(-time.Hour), time.Now().AddDate(0, 1, 0)
	authority := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "millrace test authority"},
		NotBefore: from, NotAfter: until,
		IsCA: true, BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageCertSign,
	}
	broker := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "millrace test broker"},
		NotBefore: from, NotAfter: until,
		IPAddresses: []net.IP{net.ParseIP(loopback)},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	caDER, err := x509.CreateCertificate(rand.Reader, authority, authority, caKey.Public(), caKey)
	if err != nil {
		return "", "", err
	}
	brokerDER, err := x509.CreateCertificate(rand.Reader, broker, authority, key.Public(), caKey)
	if err != nil {
		return "", "", err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return "", "", err
	}
	block := func(kind string, der []byte) string {
		return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
	}
	return block("CERTIFICATE", caDER), block("PRIVATE KEY", keyDER) + block("CERTIFICATE", brokerDER), nil
}
