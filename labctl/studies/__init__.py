"""Questions answered by measurement, each written once for every site."""
