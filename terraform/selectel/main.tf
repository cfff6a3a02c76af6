locals {
  zone      = coalesce(var.zone, "${var.region}a")
  disk_type = coalesce(var.disk_type, var.region == "ru-6" ? "fast2" : "fast")

  gpu_pools = merge([
    for letter, flavors in var.gpu_az_flavors : {
      for flavor in flavors : "${letter}-${flavor}" => merge(
        lookup(var.gpu_pools, flavor, { name = null, max_nodes = 1, preemptible = false }),
        { flavor = flavor, zone = "${var.region}${letter}" },
      )
    }
  ]...)
}

# Network

data "openstack_networking_network_v2" "external" {
  name     = "external-network"
  external = true
}

resource "openstack_networking_network_v2" "this" {
  name = var.name
}

resource "openstack_networking_subnet_v2" "this" {
  name        = var.name
  network_id  = openstack_networking_network_v2.this.id
  cidr        = var.subnet_cidr
  enable_dhcp = false # Managed Kubernetes refuses a subnet that has it.

  dns_nameservers = ["188.93.16.19", "188.93.17.19"] # Selectel's DNS servers.
}

resource "openstack_networking_router_v2" "this" {
  name                = var.name
  external_network_id = data.openstack_networking_network_v2.external.id
}

resource "openstack_networking_router_interface_v2" "this" {
  router_id = openstack_networking_router_v2.this.id
  subnet_id = openstack_networking_subnet_v2.this.id
}

# Cluster

data "selectel_mks_kube_versions_v1" "this" {
  project_id = var.project_id
  region     = var.region
}

resource "selectel_mks_cluster_v1" "this" {
  name         = var.name
  project_id   = var.project_id
  region       = var.region
  kube_version = coalesce(var.k8s_version, data.selectel_mks_kube_versions_v1.this.default_version)
  cluster_type = "BASIC"
  network_id   = openstack_networking_network_v2.this.id
  subnet_id    = openstack_networking_router_interface_v2.this.subnet_id # The route to the internet must exist first.

  enable_patch_version_auto_upgrade = false

  lifecycle {
    # A new default version would otherwise replace the nodes under a running benchmark.
    ignore_changes = [kube_version]
  }
}

resource "selectel_mks_nodegroup_v1" "system" {
  cluster_id        = selectel_mks_cluster_v1.this.id
  project_id        = var.project_id
  region            = var.region
  availability_zone = local.zone
  nodes_count       = 1
  cpus              = 4
  ram_mb            = 16384
  volume_gb         = 50
  volume_type       = "${local.disk_type}.${local.zone}"
  labels            = { "labctl.dev/pool" = "system" }

  install_nvidia_device_plugin = false
}

resource "selectel_mks_nodegroup_v1" "load" {
  cluster_id        = selectel_mks_cluster_v1.this.id
  project_id        = var.project_id
  region            = var.region
  availability_zone = local.zone
  cpus              = var.load_pool.cpus
  ram_mb            = var.load_pool.ram_mb
  volume_gb         = 50
  volume_type       = "${local.disk_type}.${local.zone}"
  labels            = { "labctl.dev/pool" = "load" }

  nodes_count         = var.initial_nodes
  enable_autoscale    = true
  autoscale_min_nodes = 0
  autoscale_max_nodes = var.load_pool.max_nodes

  install_nvidia_device_plugin = false

  taints {
    key    = "labctl.dev/pool"
    value  = "load"
    effect = "NoSchedule"
  }

  depends_on = [selectel_mks_nodegroup_v1.system]
}

resource "selectel_mks_nodegroup_v1" "gpu" {
  for_each = local.gpu_pools

  cluster_id        = selectel_mks_cluster_v1.this.id
  project_id        = var.project_id
  region            = var.region
  availability_zone = each.value.zone
  flavor_id         = each.value.flavor
  volume_gb         = var.gpu_disk_gb
  volume_type       = "${local.disk_type}.${each.value.zone}"
  preemptible       = each.value.preemptible
  labels            = { "labctl.dev/gpu" = coalesce(each.value.name, each.value.flavor) }

  nodes_count         = var.initial_nodes
  enable_autoscale    = true
  autoscale_min_nodes = 0
  autoscale_max_nodes = each.value.max_nodes

  # This also installs the driver, and a GPU group does not autoscale without it.
  install_nvidia_device_plugin = true

  taints {
    key    = "nvidia.com/gpu" # The only key that NVIDIA's DaemonSets tolerate.
    value  = "present"
    effect = "NoSchedule"
  }

  depends_on = [selectel_mks_nodegroup_v1.system]
}

data "selectel_mks_kubeconfig_v1" "this" {
  cluster_id = selectel_mks_cluster_v1.this.id
  project_id = var.project_id
  region     = var.region
}

# Share

resource "openstack_sharedfilesystem_sharenetwork_v2" "this" {
  name              = var.name
  neutron_net_id    = openstack_networking_network_v2.this.id
  neutron_subnet_id = openstack_networking_subnet_v2.this.id
}

resource "openstack_sharedfilesystem_share_v2" "this" {
  name             = var.name
  size             = var.sfs_size
  share_proto      = "NFS"
  share_type       = "${var.sfs_type}.${local.zone}"
  share_network_id = openstack_sharedfilesystem_sharenetwork_v2.this.id

  timeouts {
    create = "30m"
  }
}

resource "openstack_sharedfilesystem_share_access_v2" "nodes" {
  share_id     = openstack_sharedfilesystem_share_v2.this.id
  access_type  = "ip"
  access_to    = var.subnet_cidr
  access_level = "rw"
}
