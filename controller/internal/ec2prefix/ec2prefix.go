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

	"github.com/ipamlocal/ipam-local/controller/internal/allocator"
	"github.com/ipamlocal/ipam-local/controller/internal/nodes"
	"github.com/ipamlocal/ipam-local/controller/internal/pool"
)

// timeout covers all pages, and the SDK's own retries.
const timeout = time.Minute

var providerID = regexp.MustCompile(`^(?:aws:///(?:[a-z0-9-]*/)?)?(i-[0-9a-f]+)$`)

// New takes the region, the credentials and the endpoint from where the SDK always does.
func New(ctx context.Context) (allocator.Source, error) {
	settings, err := config.LoadDefaultConfig(ctx)
	if err != nil {
		return nil, fmt.Errorf("load the AWS settings: %w", err)
	} else if settings.Region == "" {
		return nil, errors.New("--ipv6-source ec2-prefix needs a region; set AWS_REGION")
	}
	api := ec2.NewFromConfig(settings)
	return func(ctx context.Context, ledger *pool.Ledger, node nodes.Node) (netip.Prefix, error) {
		instance, err := instanceOf(node.ProviderID)
		if err != nil {
			return netip.Prefix{}, err
		}
		prefixes, err := delegated(ctx, api, instance)
		if err != nil {
			return netip.Prefix{}, fmt.Errorf("instance %s: %w", instance, err)
		}
		// EC2 can hand on the prefix of a dead instance whose Node is still there.
		err = errors.New("none is delegated")
		for _, prefix := range prefixes {
			if err = ledger.Reserve(pool.Owner(node.Name), prefix); err == nil {
				return prefix, nil
			}
		}
		return netip.Prefix{}, fmt.Errorf("%w for an IPv6 prefix on the primary interface of %s: %w", allocator.ErrNotYet, instance, err)
	}, nil
}

func instanceOf(id string) (string, error) {
	switch match := providerID.FindStringSubmatch(id); {
	case match != nil:
		return match[1], nil
	case id == "":
		return "", fmt.Errorf("%w for spec.providerID to be set", allocator.ErrNotYet)
	case strings.Contains(id, "fargate"):
		return "", fmt.Errorf("%w: provider ID %q is Fargate's, and names no instance", allocator.ErrNever, id)
	}
	return "", fmt.Errorf("%w: provider ID %q is not aws:///ZONE/i-…, aws:////i-… or i-…", allocator.ErrNever, id)
}

// delegated returns the primary interface's prefixes, lowest first.
func delegated(ctx context.Context, api *ec2.Client, instance string) (prefixes []netip.Prefix, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	pages := ec2.NewDescribeNetworkInterfacesPaginator(api, &ec2.DescribeNetworkInterfacesInput{
		Filters:    []types.Filter{{Name: aws.String("attachment.instance-id"), Values: []string{instance}}},
		MaxResults: aws.Int32(100),
	}, func(o *ec2.DescribeNetworkInterfacesPaginatorOptions) { o.StopOnDuplicateToken = true })
	for pages.HasMorePages() {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return nil, err
		}
		for _, eni := range page.NetworkInterfaces {
			// An instance with several network cards can have a device 0 on each.
			if at := eni.Attachment; at == nil || at.DeviceIndex == nil || *at.DeviceIndex != 0 || aws.ToInt32(at.NetworkCardIndex) != 0 {
				continue
			}
			for _, entry := range eni.Ipv6Prefixes {
				prefix, err := netip.ParsePrefix(aws.ToString(entry.Ipv6Prefix))
				if err != nil || !prefix.Addr().Is6() || prefix.Addr().Is4In6() {
					return nil, fmt.Errorf("EC2 gave %q as an IPv6 prefix", aws.ToString(entry.Ipv6Prefix))
				}
				prefixes = append(prefixes, prefix.Masked())
			}
		}
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	return prefixes, nil
}
