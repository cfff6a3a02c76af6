variable "project_id" {
  description = "The cloud project in which the lab is created."
  type        = string
}

variable "name" {
  description = "The cluster's name, and the prefix of the other resources' names."
  type        = string
  default     = "labctl"
}

variable "region" {
  description = "The region, such as ru-7. Selectel calls it a pool."
  type        = string
  default     = "ru-7"
}

variable "zone" {
  description = "The zone of the share and of the nodes that have no GPU. Null is the region's zone a."
  type        = string
  default     = null
}

variable "k8s_version" {
  description = "The Kubernetes version of a new cluster. Null is Selectel's default. This module never upgrades a cluster."
  type        = string
  default     = null
}

variable "gpu_az_flavors" {
  description = "Flavor ids by the letter of their zone, such as { a = [\"3031\"] }. Each gets a pool."
  type        = map(list(string))

  validation {
    condition     = alltrue([for zone in keys(var.gpu_az_flavors) : can(regex("^[a-z]$", zone))])
    error_message = "Name each zone only by its letter: a, not ru-7a."
  }
}

variable "gpu_pools" {
  description = "By flavor id: the value of its nodes' labctl.dev/gpu label (the id if unset), and the pool's size and kind."
  type = map(object({
    name        = optional(string)
    max_nodes   = optional(number, 1)
    preemptible = optional(bool, false)
  }))
  default = {}

  validation {
    condition     = alltrue([for pool in values(var.gpu_pools) : pool.max_nodes >= 1 && pool.max_nodes <= 15])
    error_message = "A Selectel node group holds from 1 to 15 nodes."
  }
}

variable "initial_nodes" {
  description = "Nodes that each autoscaled pool is created with. Use 1 if Selectel refuses an empty pool; the autoscaler then removes it."
  type        = number
  default     = 0
}

variable "gpu_disk_gb" {
  description = "A GPU node's disk, which must hold the engine's image."
  type        = number
  default     = 150
}

variable "load_pool" {
  description = "The nodes that send the load."
  type = object({
    cpus      = optional(number, 8)
    ram_mb    = optional(number, 16384)
    max_nodes = optional(number, 4)
  })
  default = {}
}

variable "disk_type" {
  description = "The nodes' disks. Null is fast, or fast2 in ru-6, which has no other."
  type        = string
  default     = null
}

variable "sfs_size" {
  description = "The share's size in GB. It holds the results and the models' weights."
  type        = number
  default     = 200
}

variable "sfs_type" {
  description = "The share's type: basic, universal or fast."
  type        = string
  default     = "universal"
}

variable "subnet_cidr" {
  description = "The nodes' subnet. Selectel keeps 10.10.0.0/16, 10.96.0.0/12, 10.250.0.0/16 and 10.251.0.0/24 for itself."
  type        = string
  default     = "192.168.208.0/22"
}
