output "kubeconfig" {
  description = "The cluster's kubeconfig, with its administrator's key."
  value       = data.selectel_mks_kubeconfig_v1.this.raw_config
  sensitive   = true
}

output "sfs_address" {
  description = "The NFS share, as host:/path."
  value       = openstack_sharedfilesystem_share_v2.this.export_locations[0].path
}
