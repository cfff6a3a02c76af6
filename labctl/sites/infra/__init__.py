"""Making, inspecting and destroying the lab that lab.yaml describes."""
