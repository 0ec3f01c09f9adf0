"""Any model of the timm library as a backbone, from the hub or from a folder."""
