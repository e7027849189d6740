// Package period reads a length of time as users write it.
package period

import (
	"math"
	"strconv"
	"strings"
	"time"
)

// Parse reads what [time.ParseDuration] does, or a number of days such as 7d. It reports false for other text, and below zero.
func Parse(text string) (time.Duration, bool) {
	const day = 24 * time.Hour
	if number, inDays := strings.CutSuffix(text, "d"); inDays {
		days, err := strconv.ParseFloat(number, 64)
		return time.Duration(days * float64(day)), err == nil && days >= 0 && days < math.MaxInt64/float64(day)
	}
	d, err := time.ParseDuration(text)
	return d, err == nil && d >= 0
}
