"""One file per layer or model: its workloads and its peers."""
