"""The host side: requests, pages, scheduling and streaming."""
