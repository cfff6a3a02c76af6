mock_provider "selectel" {
  mock_data "selectel_mks_kube_versions_v1" {
    defaults = { default_version = "1.35.2" }
  }
}

mock_provider "openstack" {
  mock_resource "openstack_sharedfilesystem_share_v2" {
    defaults = { export_locations = [{ path = "192.168.208.9:/shares/one", preferred = "true" }] }
  }
}

variables {
  project_id     = "project"
  gpu_az_flavors = { a = ["3031"], b = ["3800"] }
  gpu_pools      = { "3800" = { name = "rtx4090", max_nodes = 3, preemptible = true } }
}

run "a_lab" {
  assert {
    condition = alltrue([
      for pool in selectel_mks_nodegroup_v1.gpu :
      pool.nodes_count == 0 && pool.autoscale_min_nodes == 0 && pool.enable_autoscale && pool.install_nvidia_device_plugin
    ])
    error_message = "An idle lab must pay for no GPU."
  }

  assert {
    condition = { for pool in selectel_mks_nodegroup_v1.gpu : pool.labels["labctl.dev/gpu"] => [
      pool.volume_type, pool.autoscale_max_nodes, pool.preemptible, pool.taints[0].key
      ] } == {
      "3031"    = ["fast.ru-7a", 1, false, "nvidia.com/gpu"]
      "rtx4090" = ["fast.ru-7b", 3, true, "nvidia.com/gpu"]
    }
    error_message = "Each flavor needs a labelled, tainted pool in its zone."
  }

  assert {
    condition     = openstack_sharedfilesystem_share_access_v2.nodes.access_to == openstack_networking_subnet_v2.this.cidr
    error_message = "The nodes, and only they, may mount the share."
  }

  assert {
    condition     = output.sfs_address == "192.168.208.9:/shares/one" && selectel_mks_cluster_v1.this.kube_version == "1.35.2"
    error_message = "The share's address and the default version must come from the cloud."
  }
}

run "a_zone_is_a_letter" {
  command = plan

  variables {
    gpu_az_flavors = { ru-7a = ["3031"] }
  }

  expect_failures = [var.gpu_az_flavors]
}
