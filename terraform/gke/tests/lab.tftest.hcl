mock_provider "google" {
  mock_resource "google_container_cluster" {
    defaults = { endpoint = "192.0.2.1" }
  }

  mock_resource "google_filestore_instance" {
    defaults = { networks = { ip_addresses = ["10.0.0.2"] } }
  }
}

variables {
  project_id = "my-project"
  region     = "us-central1"
  gpu_pools = {
    l4 = { machine_type = "g2-standard-8", accelerator = "nvidia-l4", zone = "us-central1-a" }
    t4 = { machine_type = "n1-standard-8", accelerator = "nvidia-tesla-t4", zone = "us-central1-c", max_nodes = 3, preemptible = true }
  }
}

run "a_lab" {
  assert {
    condition = alltrue([
      for pool in google_container_node_pool.gpu : pool.initial_node_count == 0 && pool.autoscaling[0].total_min_node_count == 0
    ])
    error_message = "An idle lab must pay for no GPU."
  }

  assert {
    condition = { for pool in google_container_node_pool.gpu : pool.node_config[0].labels["labctl.dev/gpu"] => [
      one(pool.node_locations), pool.autoscaling[0].total_max_node_count, pool.node_config[0].spot, pool.node_config[0].taint[0].key
      ] } == {
      l4 = ["us-central1-a", 1, false, "nvidia.com/gpu"]
      t4 = ["us-central1-c", 3, true, "nvidia.com/gpu"]
    }
    error_message = "Each GPU needs a labelled, tainted pool in its zone."
  }

  assert {
    condition     = output.nfs_address == "10.0.0.2:/lab" && yamldecode(output.kubeconfig).clusters[0].cluster.server == "https://192.0.2.1"
    error_message = "The outputs must lead to the share and the cluster."
  }

  assert {
    condition     = !google_container_cluster.this.deletion_protection
    error_message = "The lab must be destroyable."
  }
}

run "a_share_below_filestores_least" {
  command = plan

  variables {
    share_size_gb = 200
  }

  expect_failures = [var.share_size_gb]
}
