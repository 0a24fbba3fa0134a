"""Back ends. Each lays out weights, and turns graphs into something callable."""
