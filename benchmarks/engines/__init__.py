"""One program for each engine. Each measures one `Job`, in a process of its own."""
