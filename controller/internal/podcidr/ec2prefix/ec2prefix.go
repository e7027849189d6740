// Package ec2prefix finds the IPv6 prefix that EC2 has delegated to a Node's
// primary network interface.
package ec2prefix

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/assigner"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/cidrpool"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/nodes"
)

// timeout covers all pages, and the SDK's own retries.
const timeout = time.Minute

var providerID = regexp.MustCompile(`^(?:aws:///(?:[a-z0-9-]*/)?)?(i-[0-9a-f]+)$`)

// New takes the region, the credentials and the endpoint from where the SDK always does.
// Its Source never waits for EC2: it calls wake with the Node's name once it has an answer.
func New(ctx context.Context, wake func(node string)) (assigner.Source, error) {
	settings, err := config.LoadDefaultConfig(ctx)
	if err != nil {
		return nil, fmt.Errorf("load the AWS settings: %w", err)
	}
	if settings.Region == "" {
		return nil, errors.New("--ipv6-source ec2-prefix needs a region; set AWS_REGION")
	}
	api := ec2.NewFromConfig(settings)
	batches := &batcher{wake: wake, wanted: make(chan struct{}, 1), waiters: map[string][]string{},
		answers: map[string]answer{}}
	batches.describe = func(ctx context.Context, instances []string) (map[string]answer, error) {
		return delegated(ctx, api, instances)
	}
	go batches.run(ctx)
	return func(_ context.Context, ledger *cidrpool.Ledger, node nodes.Node) (netip.Prefix, error) {
		instance, err := instanceOf(node.ProviderID)
		if err != nil {
			return netip.Prefix{}, err
		}
		a, known := batches.ask(instance, node.Name)
		if !known {
			return netip.Prefix{}, assigner.ErrAsking
		}
		if a.err != nil {
			batches.forget(instance)
			return netip.Prefix{}, fmt.Errorf("instance %s: %w", instance, a.err)
		}
		// EC2 can hand on the prefix of a dead instance whose Node is still there.
		err = errors.New("none is delegated")
		for _, prefix := range a.prefixes {
			if err = ledger.Reserve(cidrpool.Owner(node.Name), prefix); err == nil {
				return prefix, nil
			}
		}
		batches.forget(instance)
		return netip.Prefix{}, fmt.Errorf("%w for an IPv6 prefix on the primary interface of %s: %w",
			assigner.ErrNotYet, instance, err)
	}, nil
}

func instanceOf(id string) (string, error) {
	switch match := providerID.FindStringSubmatch(id); {
	case match != nil:
		return match[1], nil
	case id == "":
		return "", fmt.Errorf("%w for spec.providerID to be set", assigner.ErrNotYet)
	case strings.Contains(id, "fargate"):
		return "", fmt.Errorf("%w: provider ID %q is Fargate's, and names no instance", assigner.ErrNever, id)
	}
	return "", fmt.Errorf("%w: provider ID %q is not aws:///ZONE/i-…, aws:////i-… or i-…", assigner.ErrNever, id)
}

// delegated returns the prefixes of each instance's primary interface, lowest first.
func delegated(ctx context.Context, api *ec2.Client, instances []string) (map[string]answer, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	pages := ec2.NewDescribeNetworkInterfacesPaginator(api, &ec2.DescribeNetworkInterfacesInput{
		Filters:    []types.Filter{{Name: aws.String("attachment.instance-id"), Values: instances}},
		MaxResults: aws.Int32(1000),
	}, func(o *ec2.DescribeNetworkInterfacesPaginatorOptions) { o.StopOnDuplicateToken = true })
	answers := map[string]answer{}
	for pages.HasMorePages() {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return nil, err
		}
		for _, eni := range page.NetworkInterfaces {
			// An instance with several network cards can have a device 0 on each.
			if at := eni.Attachment; at != nil && at.DeviceIndex != nil && *at.DeviceIndex == 0 &&
				aws.ToInt32(at.NetworkCardIndex) == 0 {
				answers[aws.ToString(at.InstanceId)] = prefixesOf(eni)
			}
		}
	}
	return answers, nil
}

func prefixesOf(eni types.NetworkInterface) (a answer) {
	for _, entry := range eni.Ipv6Prefixes {
		prefix, err := netip.ParsePrefix(aws.ToString(entry.Ipv6Prefix))
		if err != nil || !prefix.Addr().Is6() || prefix.Addr().Is4In6() {
			return answer{err: fmt.Errorf("EC2 gave %q as an IPv6 prefix", aws.ToString(entry.Ipv6Prefix))}
		}
		a.prefixes = append(a.prefixes, prefix.Masked())
	}
	slices.SortFunc(a.prefixes, netip.Prefix.Compare)
	return a
}
