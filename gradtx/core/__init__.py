"""The rule protocol, the algebra on it, and the one place that knows about trees and state."""
