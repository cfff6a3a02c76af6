locals {
  zone   = coalesce(var.zone, "${var.region}-b")
  scopes = ["https://www.googleapis.com/auth/cloud-platform"]
}

# Reading the project checks the credentials during the plan, before anything is created.
data "google_project" "this" {
  project_id = var.project_id
}

resource "google_project_service" "this" {
  for_each = toset(["compute", "container", "file", "iam"])

  project            = data.google_project.this.project_id
  service            = "${each.key}.googleapis.com"
  disable_on_destroy = false
}

# Network

resource "google_compute_network" "this" {
  name                    = var.name
  auto_create_subnetworks = false

  depends_on = [google_project_service.this]
}

resource "google_compute_subnetwork" "this" {
  name          = var.name
  network       = google_compute_network.this.id
  ip_cidr_range = var.subnet_cidr
}

# Cluster

# The project's default account would give the nodes the rights of an editor.
resource "google_service_account" "nodes" {
  account_id = "${var.name}-nodes"

  depends_on = [google_project_service.this]
}

resource "google_project_iam_member" "nodes" {
  for_each = toset(["container.defaultNodeServiceAccount", "artifactregistry.reader"])

  project = var.project_id
  role    = "roles/${each.key}"
  member  = "serviceAccount:${google_service_account.nodes.email}"
}

resource "google_container_cluster" "this" {
  name               = var.name
  location           = local.zone
  min_master_version = var.k8s_version
  network            = google_compute_network.this.id
  subnetwork         = google_compute_subnetwork.this.id
  datapath_provider  = "ADVANCED_DATAPATH" # It enforces network policies.

  remove_default_node_pool = true
  initial_node_count       = 1
  deletion_protection      = false

  ip_allocation_policy {}

  cluster_autoscaling {
    autoscaling_profile = "OPTIMIZE_UTILIZATION" # Idle nodes are removed sooner.
  }

  # Otherwise GKE runs a DCGM exporter beside the GPU operator's.
  monitoring_config {
    enable_components = ["SYSTEM_COMPONENTS"]
  }

  # Prevents pods from using the nodes' credentials.
  workload_identity_config {
    workload_pool = "${var.project_id}.svc.id.goog"
  }

  depends_on = [google_project_iam_member.nodes]
}

resource "google_container_node_pool" "system" {
  name       = "system"
  cluster    = google_container_cluster.this.id
  node_count = 1

  node_config {
    machine_type    = "e2-standard-4"
    service_account = google_service_account.nodes.email
    oauth_scopes    = local.scopes
    labels          = { "labctl.dev/pool" = "system" }
  }
}

resource "google_container_node_pool" "load" {
  name               = "load"
  cluster            = google_container_cluster.this.id
  initial_node_count = 0

  autoscaling {
    total_min_node_count = 0
    total_max_node_count = var.load_pool.max_nodes
  }

  node_config {
    machine_type    = var.load_pool.machine_type
    service_account = google_service_account.nodes.email
    oauth_scopes    = local.scopes
    labels          = { "labctl.dev/pool" = "load" }

    taint {
      key    = "labctl.dev/pool"
      value  = "load"
      effect = "NO_SCHEDULE"
    }
  }

  lifecycle {
    ignore_changes = [initial_node_count]
  }
}

resource "google_container_node_pool" "gpu" {
  for_each = var.gpu_pools

  name               = "gpu-${each.key}"
  cluster            = google_container_cluster.this.id
  node_locations     = [each.value.zone]
  initial_node_count = 0

  autoscaling {
    total_min_node_count = 0
    total_max_node_count = each.value.max_nodes
    location_policy      = "ANY"
  }

  # The GPU operator installs the driver, the device plugin and DCGM. Its driver needs Ubuntu.
  node_config {
    machine_type    = each.value.machine_type
    image_type      = "UBUNTU_CONTAINERD"
    disk_size_gb    = var.gpu_disk_gb
    spot            = each.value.preemptible
    service_account = google_service_account.nodes.email
    oauth_scopes    = local.scopes

    labels = {
      "labctl.dev/gpu"                          = each.key
      "gke-no-default-nvidia-gpu-device-plugin" = "true"
    }

    guest_accelerator {
      type  = each.value.accelerator
      count = each.value.per_node

      gpu_driver_installation_config {
        gpu_driver_version = "INSTALLATION_DISABLED"
      }
    }

    taint {
      key    = "nvidia.com/gpu" # The only key that NVIDIA's DaemonSets tolerate.
      value  = "present"
      effect = "NO_SCHEDULE"
    }
  }

  lifecycle {
    ignore_changes = [initial_node_count]
  }

  depends_on = [google_container_node_pool.system]
}

# Share

resource "google_filestore_instance" "this" {
  name     = var.name
  location = local.zone
  tier     = var.share_tier

  file_shares {
    name        = "lab"
    capacity_gb = var.share_size_gb
  }

  networks {
    network = google_compute_network.this.name
    modes   = ["MODE_IPV4"]
  }

  timeouts {
    create = "60m" # After a timeout, the provider leaves the instance out of the state.
  }
}
