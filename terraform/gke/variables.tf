variable "project_id" {
  description = "The Google Cloud project in which the lab is created."
  type        = string
}

variable "name" {
  description = "The cluster's name, and the prefix of the other resources' names."
  type        = string
  default     = "labctl"
}

variable "region" {
  description = "The region, such as us-central1."
  type        = string
}

variable "zone" {
  description = "The zone of the control plane, the share and the nodes that have no GPU. Null is the region's zone b, which every region has."
  type        = string
  default     = null
}

variable "k8s_version" {
  description = "The lowest version of the control plane. Null is the regular channel's default."
  type        = string
  default     = null
}

variable "gpu_pools" {
  description = "One node pool for each GPU. The key is the value of its nodes' labctl.dev/gpu label."
  type = map(object({
    machine_type = string
    accelerator  = string
    zone         = string
    per_node     = optional(number, 1)
    max_nodes    = optional(number, 1)
    preemptible  = optional(bool, false)
  }))

  validation {
    condition     = alltrue([for pool in values(var.gpu_pools) : startswith(pool.zone, "${var.region}-")])
    error_message = "Each pool's zone must be in the region."
  }
}

variable "gpu_disk_gb" {
  description = "A GPU node's disk, which must hold the engine's image."
  type        = number
  default     = 150
}

variable "load_pool" {
  description = "The nodes that send the load."
  type = object({
    machine_type = optional(string, "n2-standard-8")
    max_nodes    = optional(number, 4)
  })
  default = {}
}

variable "share_size_gb" {
  description = "The share's size. It holds the results and the models' weights."
  type        = number
  default     = 1024

  validation {
    condition     = var.share_size_gb >= 1024
    error_message = "Filestore's smallest share has 1024 GiB."
  }
}

variable "share_tier" {
  description = "BASIC_HDD, or BASIC_SSD, which loads weights faster and needs 2560 GiB."
  type        = string
  default     = "BASIC_HDD"
}

variable "subnet_cidr" {
  description = "The nodes' subnet."
  type        = string
  default     = "192.168.208.0/22"
}
