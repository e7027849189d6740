// Package ec2test is a local server that speaks EC2's Query protocol, as far as
// DescribeNetworkInterfaces goes.
package ec2test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
)

// Interface is attached to an instance.
type Interface struct {
	Device, Card int
	Prefixes     []string
}

// Failure is one of EC2's error replies.
type Failure struct {
	Status int
	Code   string
}

// As EC2's reference lists them.
var (
	Throttled = Failure{http.StatusServiceUnavailable, "RequestLimitExceeded"}
	Internal  = Failure{http.StatusInternalServerError, "InternalError"}
	Denied    = Failure{http.StatusForbidden, "UnauthorizedOperation"}
)

// Server gives one interface on each page for each instance that is asked for.
type Server struct {
	mu        sync.Mutex
	instances map[string][]Interface
	failures  []Failure
	calls     int
}

// Start points this process, and those that it starts, at a new Server, with static
// credentials and with instance metadata disabled.
func Start(t testing.TB) *Server {
	s := &Server{instances: map[string][]Interface{}}
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	for name, value := range map[string]string{
		"AWS_ENDPOINT_URL": server.URL, "AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "eu-west-1",
		"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test",
		"AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull,
	} {
		t.Setenv(name, value)
	}
	return s
}

// Attach sets an instance's interfaces.
func (s *Server) Attach(instance string, interfaces ...Interface) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.instances[instance] = interfaces
}

// Fail gives the next replies. A zero Failure lets one request through.
func (s *Server) Fail(failures ...Failure) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failures = failures
}

// Calls counts the requests so far.
func (s *Server) Calls() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls++
	var failure Failure
	switch {
	case !strings.HasPrefix(r.Header.Get("Authorization"), "AWS4-HMAC-SHA256 Credential=test/"):
		failure = Failure{http.StatusUnauthorized, "AuthFailure"}
	case r.FormValue("Action") != "DescribeNetworkInterfaces" || r.FormValue("Version") != "2016-11-15":
		failure = Failure{http.StatusBadRequest, "InvalidAction"}
	case r.FormValue("Filter.1.Name") != "attachment.instance-id":
		failure = Failure{http.StatusBadRequest, "InvalidParameterValue"}
	case r.Form.Has("Filter.1.Value.201"):
		failure = Failure{http.StatusBadRequest, "FilterLimitExceeded"}
	case len(s.failures) > 0:
		failure, s.failures = s.failures[0], s.failures[1:]
	}
	w.Header().Set("Content-Type", "text/xml;charset=UTF-8")
	if failure.Status != 0 {
		w.WriteHeader(failure.Status)
		fmt.Fprintf(w, `<Response><Errors><Error><Code>%s</Code><Message>a test</Message></Error></Errors>`+
			`<RequestID>1</RequestID></Response>`, failure.Code)
		return
	}

	page, _ := strconv.Atoi(r.FormValue("NextToken"))
	var items, next string
	for key, values := range r.Form {
		attached := s.instances[values[0]]
		if !strings.HasPrefix(key, "Filter.1.Value.") || page >= len(attached) {
			continue
		}
		var prefixes string
		for _, prefix := range attached[page].Prefixes {
			prefixes += "<item><ipv6Prefix>" + prefix + "</ipv6Prefix></item>"
		}
		items += fmt.Sprintf(`<item><networkInterfaceId>eni-%d</networkInterfaceId><status>in-use</status><attachment>
<instanceId>%s</instanceId><deviceIndex>%d</deviceIndex><networkCardIndex>%d</networkCardIndex><status>attached</status>
</attachment><ipv6PrefixSet>%s</ipv6PrefixSet></item>`,
			page, values[0], attached[page].Device, attached[page].Card, prefixes)
		if page+1 < len(attached) {
			next = fmt.Sprintf("<nextToken>%d</nextToken>", page+1)
		}
	}
	fmt.Fprintf(w, `<DescribeNetworkInterfacesResponse xmlns="http://ec2.amazonaws.com/doc/2016-11-15/">
<requestId>1</requestId>
<networkInterfaceSet>%s</networkInterfaceSet>%s</DescribeNetworkInterfacesResponse>`, items, next)
}
